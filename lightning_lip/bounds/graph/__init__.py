"""One real forward pass, recorded as the steps that lead from the input to the outputs."""
