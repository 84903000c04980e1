"""Update transforms that every learner has."""
