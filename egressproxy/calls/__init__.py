"""Tool calls: their credentials, lifetimes, budgets and approvals."""
