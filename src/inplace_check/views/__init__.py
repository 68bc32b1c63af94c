"""Pure functions from a Report to text, HTML, SVG and the form that a notebook stores."""
