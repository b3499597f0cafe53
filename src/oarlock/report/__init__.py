"""One offline page about one run or several."""
