"""From a log's files to an encoder and shuffled, encoded rows, on all threads of all ranks.

| pass | a task is | in |
| --- | --- | --- |
| digest the files, and cut them | a range of bytes | `spans` |
| parse the text into a spool | a span | `parsing` |
| settle roles, count ids and fit transforms | a column | `fitting`, `columns`, `growing` |
| encode the rows, and deal them to pieces | a page of the spool, and then a piece | `encoding`, `dealing` |

The tasks follow from the data alone, so no number of threads or ranks changes a byte of the result.
"""
