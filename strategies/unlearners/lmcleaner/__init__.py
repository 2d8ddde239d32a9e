"""`lmcleaner`: sweep the log, with a few clients running rounds again to measure how it must change."""
