from launcher.imports import keep_imports_offline

keep_imports_offline()
