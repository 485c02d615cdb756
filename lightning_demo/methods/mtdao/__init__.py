"""MT-DAO: local steps with slow momentum, and rare averagings."""
