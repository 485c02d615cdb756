"""Operations on tensors that both methods use. Nothing here communicates."""
