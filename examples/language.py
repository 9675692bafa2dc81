"""A text model: it tells a sentence's language from runs of letters, learned from the lines below."""

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

import carpool

LINES = {
    "en": "The train leaves at eight, and we should be there by noon. Would you like something to drink? "
    "I think that they have already gone home. What is the way to the nearest school? Thank you for "
    "your help. It is a small town where life is quiet, but there are no shops in it.",
    "de": "Der Zug fährt um acht ab, und wir sollten mittags dort sein. Möchtest du etwas trinken? Ich "
    "glaube, dass sie schon nach Hause gegangen sind. Wie ist der Weg zur nächsten Schule? Danke "
    "für deine Hilfe. Es ist eine kleine Stadt, wo das Leben ruhig ist, aber es gibt dort keine "
    "Läden.",
    "fr": "Le train part à huit heures, et nous devrions y être pour midi. Voulez-vous quelque chose à "
    "boire ? Je pense qu'ils sont déjà rentrés chez eux. Quel est le chemin de l'école la plus "
    "proche ? Merci de votre aide. C'est une petite ville où la vie est calme, mais il n'y a pas de "
    "magasins.",
    "es": "El tren sale a las ocho, y deberíamos estar allí al mediodía. ¿Quieres algo de beber? Creo que "
    "ya se han ido a casa. ¿Cuál es el camino a la escuela más cercana? Gracias por tu ayuda. Es un "
    "pueblo pequeño donde la vida es tranquila, pero no hay tiendas en él.",
}


@carpool.model(task="text-classification", example="Wo ist der nächste Bahnhof?")
class Language:
    """Whether a sentence is English, German, French or Spanish. The likeliest comes first."""

    def __init__(self) -> None:
        letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 3))
        self.pipeline = make_pipeline(letters, MultinomialNB(alpha=0.01)).fit(
            list(LINES.values()), list(LINES)
        )

    def __call__(self, texts: list[str]) -> list[list[dict]]:
        labels = self.pipeline.classes_.tolist()
        return [
            [{"label": labels[index], "score": row[index]} for index in row.argsort()[::-1]]
            for row in self.pipeline.predict_proba(texts)
        ]
