"""Other summary tools' calls and layouts, each a view of one fxsum report.

Import from the module that is named after the tool: `torchinfo`, `torchsummary`, `model_summary`,
`dnn_printer`, `model_info`, `paddle` or `megengine`.
"""
