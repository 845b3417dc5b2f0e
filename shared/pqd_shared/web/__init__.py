"""The HTTP server, templates and charts of both services. Each page or report is one HTML document."""
