"""`tensorway.Store`, and how Python values become a store's columns and come back."""
