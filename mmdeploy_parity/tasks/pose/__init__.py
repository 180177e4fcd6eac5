"""mmpose's top-down estimators."""
