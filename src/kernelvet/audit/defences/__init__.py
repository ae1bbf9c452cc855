"""The four defences of an audit's result."""
