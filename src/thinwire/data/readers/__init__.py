"""From files, frames and arrays to `Rows`. A reader's library is imported only when its format is met."""
