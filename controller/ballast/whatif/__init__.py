"""The CLI's questions: plan, simulate, split and release. The operator asks none of them."""
