"""Tables, plots and HTML that evaluation, comparison and tuning share."""
