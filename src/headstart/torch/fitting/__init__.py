"""The stages that sample rows, plan the fit, write new weights and verify them."""
