"""The leading eigenvector of a symmetric matrix, by Oja's flow and its discretisations."""
