"""What a run cost and saved: measuring it, logging it, and the closing report."""
