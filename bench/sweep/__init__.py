"""Find slow edge cases: time unusual combinations and shapes against the fastest peer or NumPy.

make sweep                        # A sample of the combinations of loss, solver and entry point.
make sweep ONLY="auto sparse"     # The cases whose names contain all of these words.
make sweep FULL=1                 # All combinations, which take much longer to compile.
"""
