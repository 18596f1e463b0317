"""Measuring a fitted model without pooling a row: metrics and standard errors."""
