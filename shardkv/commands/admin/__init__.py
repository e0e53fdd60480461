"""Commands that are seldom run, most of them by the supervisor. These are not compiled."""
