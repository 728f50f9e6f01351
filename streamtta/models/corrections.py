CLASS_NAMES = "classes matched by name"
