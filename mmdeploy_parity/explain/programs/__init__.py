"""Why a whole program, such as an application or the SDK, departs from the model that it runs."""
