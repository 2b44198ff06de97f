"""Linear layers for Hopper in Gluon. The portable kernel defines their results.

Both kernels start on the weight while the previous kernel runs, so the two kernels before a product
must not write its weight.
"""
