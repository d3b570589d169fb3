"""`ballast demo`: the real operator on a throwaway control plane, beside a stand-in Argo CD.

Only what the demo calls belongs here. The tests build on it in tests/support.
"""
