"""`TabularClassifier` and `TabularRegressor` beside boosted trees, on real tables."""
