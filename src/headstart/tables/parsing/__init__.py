"""The one parser of column values, for DataFrames and for files.

`columns.infer_column` determines a column's `ColumnFormat` in training, and `columns.create_parser`
applies that format to later tables. Both produce a `ParsedColumn`.
"""
