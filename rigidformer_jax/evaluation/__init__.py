"""Scores a model by the protocol of RigidFormer (Dou et al., arXiv 2605.09196), which follows HopNet's."""
