"""Where tasks come from. A frontend writes a plan, which is then cached like any result."""
