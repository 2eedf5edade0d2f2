"""Estimators for raw tables, which need no settings.

Read `search.py` first: it races the recipes of `plan.py` over folds, and `member.py` trains one.
"""
