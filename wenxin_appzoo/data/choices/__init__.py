"""Multiple-choice questions, as MMLU, C-Eval and CMMLU publish them."""
