"""The served model as a program, and as a folder that predicts from raw input without FedUnlearn."""
