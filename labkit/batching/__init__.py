"""What people expect of vmap and do not get: per-sample functions, ragged batches and bounded memory."""
