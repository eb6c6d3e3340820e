"""There are no models. Django sends its migration signals only for an app that has this module."""
