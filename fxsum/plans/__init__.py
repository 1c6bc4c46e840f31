"""The options of an analysis, and the frozen `Plan` that they are parsed into once."""
