"""The proximal Newton method on pooled Hessians, which `auto` takes where rounds cost more than bytes."""
