"""What a fit returns: the model and its file, metrics, standard errors and the summary."""
