"""An activation and a loss that suit Lipschitz networks."""
