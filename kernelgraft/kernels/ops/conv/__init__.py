"""A causal depthwise convolution over tokens, with the channels last.

y[t] = silu(bias + Σⱼ weight[:, W − 1 − j] · x[t − j])       for j below W, within t's document
"""
