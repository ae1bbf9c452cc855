"""An audit's report: `summary` holds the figures, and `writing` sets them as JSON, Markdown and a page."""
