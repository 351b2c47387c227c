"""The reverse-mode graph of one call: trace it with marks, then differentiate it op by op."""
