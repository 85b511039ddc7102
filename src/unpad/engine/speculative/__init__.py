"""Several tokens a step: guesses run as further rows, and those that the model agrees with stay."""
