from launcher.imports import keep_imports_offline, limit_hub_timeouts

keep_imports_offline()
limit_hub_timeouts()
