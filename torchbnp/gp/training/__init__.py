"""How ``GPRegression.fit`` finds a kernel's structure and hyperparameters."""
