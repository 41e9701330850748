"""A PDF, a Word file, a web page or a mail into text and pages."""
