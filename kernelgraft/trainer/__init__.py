"""What do Trainer and TRL get? The flag, its reports, and their heads."""
