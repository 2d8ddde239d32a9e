"""`lmcleaner`: sweep the log, run the last rounds again for real, and escalate until they bear the result out."""
