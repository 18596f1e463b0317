"""Fit regularised convex models to data split over machines, to a certified optimum, in few bytes."""
