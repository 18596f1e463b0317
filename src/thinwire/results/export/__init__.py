"""A model in forms that run without thinwire: a scikit-learn pipeline, and an expression of SQL."""
