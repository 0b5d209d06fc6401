"""What is kept between runs: evidence, the outcomes of single cases, and the runs of references."""
