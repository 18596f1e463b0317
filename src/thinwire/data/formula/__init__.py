"""Formulas and row conditions, in R's syntax and with R's meaning. They are data, and never run as Python.

Text is parsed (`syntax`) and expanded into terms (`terms`). Each node computes the formula's variables from its columns
(`functions`, `frame`), and the nodes agree on these as on any columns. Sums give any centres and knots (`pooling`).
Then each node builds the terms' features (`bases`, `design`).
"""
