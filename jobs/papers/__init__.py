"""The two papers that Tailrace implements. No other job imports them."""
