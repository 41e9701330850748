"""The kinds of answer: free text, a label, a list of labels, JSON."""
